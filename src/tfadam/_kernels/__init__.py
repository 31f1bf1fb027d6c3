"""The rule, compiled. Each module loads its compiler or framework, so import only the one needed."""
