"""What only training needs: initializers, penalties, constraints and the loss."""
