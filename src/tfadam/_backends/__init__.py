"""The rule in each framework's own operations. A framework's front end and Keras share them."""
