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
  - index.md
  - Modelling:
      - models.md
      - data.md
      - more-kernels.md
      - likelihoods.md
      - fitting.md
      - error-bars.md
      - posterior.md
      - many.md
      - forecasting.md
      - emulators.md
  - Large data:
      - methods.md
      - vecchia.md
      - structured.md
      - sparse.md
      - iterative.md
      - devices.md
  - Tools:
      - selection.md
      - optimisation.md
      - plots.md
      - saving.md
      - sklearn.md
  - Background:
      - speed.md
      - precision.md
      - extending.md
      - migrating.md
      - benchmarks.md
      - architecture.md
      - reference.md
