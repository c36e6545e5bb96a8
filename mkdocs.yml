site_name: probjax_ais
site_description: Annealed importance sampling and sequential Monte Carlo on JAX
use_directory_urls: false
exclude_docs: |
  site_hooks.py
  examples/
hooks: [docs/site_hooks.py]
watch: [README.md, probjax_ais]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - choosing.md
      - migrating.md
  - One call:
      - infer.md
      - interop.md
      - infer-method.md
  - Kernels:
      - contract.md
      - samplers.md
      - moves.md
      - discrete.md
      - annealing.md
      - diffusion.md
  - More:
      - gradients.md
      - reranking.md
      - long-runs.md
  - Reference:
      - api.md
      - statuses.md
      - performance.md
      - speed-cases.md
      - design.md
      - changelog.md
