site_name: gpjax-lite
theme: readthedocs
markdown_extensions:
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warnings: false }  # Fields are not in a signature that it can see.
            filters: ["!^_"]
            members_order: source
            show_bases: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Walk-through: index.md
  - recipes.md
  - Guides:
      - error-bars.md
      - forecasting.md
      - outputs.md
      - many.md
      - likelihoods.md
      - optimisation.md
  - Large data:
      - methods.md
      - vecchia.md
      - structured.md
      - sparse.md
      - iterative.md
      - devices.md
  - Models and fits:
      - data.md
      - models.md
      - more-kernels.md
      - fitting.md
      - posterior.md
      - selection.md
      - extending.md
  - Tools:
      - plots.md
      - saving.md
      - sklearn.md
      - migrating.md
  - Reference:
      - speed.md
      - precision.md
      - benchmarks.md
      - reference.md
  - For maintainers:
      - architecture.md
      - formats.md
