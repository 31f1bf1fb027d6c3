site_name: tfadam
site_description: TensorFlow's Adam optimizer, bit for bit
strict: true
hooks: [scripts/mkdocs_hook.py]
watch: [README.md, CHANGELOG.md]
theme:
  name: readthedocs
  highlightjs: false # it would load from another host
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# The paths are the repository's. See the hook.
nav:
  - Overview: README.md
  - Moving a run:
      - docs/writing.md
      - docs/resume.md
      - docs/loops.md
      - docs/porting.md
      - docs/checkpoints.md
  - The optimizer:
      - docs/tutorial.ipynb
      - docs/torch.md
      - docs/jax.md
      - docs/keras.md
      - docs/tensorflow.md
      - docs/numpy.md
      - docs/exactness.md
      - docs/speed.md
  - Looking up:
      - docs/reference.md
      - docs/glossary.md
      - CHANGELOG.md
  - Development:
      - docs/internals.md
      - docs/internals-resume.md
      - docs/contributing.md
