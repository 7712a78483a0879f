site_name: fastattn
site_description: Fused attention for PyTorch
site_dir: build/site
strict: true
use_directory_urls: false # so that the site also opens from disk

theme:
  name: material
  font: false # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections]
extra:
  generator: false
extra_css: [style.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: true
            show_source: false
            show_bases: false
            separate_signature: true
            show_overloads: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"
not_in_nav: /benchmarks/*/index.md

nav:
  - Home: index.md
  - Installing: install.md
  - Concepts: concepts.md
  - Tasks:
      - Speed up a model: tasks/speed-up.md
      - Serve embeddings: tasks/serve.md
      - Write a mask: tasks/write-a-mask.md
      - Gallery of masks: gallery/index.md
      - Generate text: tasks/generate.md
      - Train: tasks/train.md
      - Export: tasks/export.md
  - Reference:
      - API: api.md
      - Attention functions: attention.md
      - Mask and score functions: flex.md
      - Converting models: drop-in.md
      - Fused layers: fused.md
      - transformers: transformers.md
      - Unpadding: unpadding.md
      - Caches: caches.md
      - Precision: precision.md
      - Several processes: distributed.md
      - Encoder-decoder: models.md
      - GPUs: gpus.md
      - Command line: commands.md
  - Benchmarks:
      - Summary: benchmarks.md
      - Method: benchmarks/method.md
  - Internals:
      - Architecture: architecture.md
      - CPU back end: cpu.md
      - Triton back end: triton.md
      - CUDA C++ back end: cuda.md
      - GPU instruction counts: gpu-counts.md
      - Development: development.md
