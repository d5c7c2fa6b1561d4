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
  - Models and backward passes: models.md
  - Jacobians and kernels: jacobians.md
  - Attribution: attribution.md
  - An index of gradients: gradient-index.md
  - Curvature: curvature.md
  - Operators: operators.md
  - Error bars: error-bars.md
  - Spectra: spectra.md
  - Optimizers: optimizers.md
  - Least squares and Hessian-free: least-squares.md
  - Trainer, Lightning, torch.compile and FSDP: stacks.md
  - Language models: language-models.md
  - Several processes: distributed.md
  - Layers: layers.md
  - What is refused: refusals.md
  - Extending: extending.md
  - Coming from other libraries: migration.md
  - Architecture: architecture.md
  - Performance: performance.md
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
