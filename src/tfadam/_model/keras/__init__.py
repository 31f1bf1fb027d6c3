"""The reader of Keras's configurations. It alone knows what each version of Keras does with them."""
