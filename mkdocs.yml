site_name: gradxform
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
use_directory_urls: false
extra_css: [style.css]
nav:
  - Home: index.md
  - Moving from Optax: from-optax.md
  - Guides:
      - Recipes: recipes.md
      - Which optimizer?: which-optimizer.md
      - Every optimizer: optimizers.md
      - Half precision: half-precision.md
      - Compressed state: compressed-state.md
      - Fitting a larger model: larger-models.md
      - Sparse rows: sparse-rows.md
      - Scaling out: scaling-out.md
      - Resuming: resuming.md
      - The lab: lab.md
  - Inside:
      - Performance: performance.md
      - Architecture: architecture.md
      - Adding a method: adding-a-method.md
  - Reference:
      - Transformations: reference/transformations.md
      - Schedules: reference/schedules.md
      - Losses and projections: reference/losses.md
      - Trees and micro-batches: reference/trees.md
      - Lab and testing: reference/tools.md
markdown_extensions:
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            separate_signature: true
            show_root_toc_entry: false
            show_bases: false
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
