site_name: backjac
site_description: Per-sample gradients and Jacobians, curvature and second-order optimizers for any PyTorch model
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Per-sample gradients and norms: quantities.md
  - Private training: private-training.md
  - Clipping: clipping.md
  - Wrong labels and influence: attribution.md
  - Searching a corpus: gradient-index.md
  - Error bars: error-bars.md
  - Optimizers: optimizers.md
  - Least squares and Hessian-free: least-squares.md
  - Jacobians and kernels: jacobians.md
  - Curvature of a batch: curvature.md
  - Operators and spectra: operators.md
  - Models and samples: models.md
  - Trainer, Lightning and torch.compile: stacks.md
  - Several processes: distributed.md
  - What is refused: refusals.md
  - Coming from other libraries: migration.md
  - Jacobians of one layer: layers.md
  - Extending: extending.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API: api.md
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: false
            merge_init_into_class: true
            docstring_options:
              warn_missing_types: false
