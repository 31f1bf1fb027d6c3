"""Running the stored model and the port in step, and wording their first difference."""
