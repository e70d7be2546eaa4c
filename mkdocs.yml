# `make docs` builds the manual into site/. It opens from the disk, and loads nothing from other hosts.
# Only its search needs a server: `mkdocs serve`.
site_name: earsweep
strict: true
use_directory_urls: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Guides:
      - guides/sweep.md
      - guides/templates.md
      - guides/photographs.md
      - guides/benchmark.md
  - Reference:
      - commands.md
      - api.md
      - running.md
      - gpu.md
      - scale.md
      - data.md
      - images.md
      - photographs.md
      - features.md
      - models.md
      - alignment.md
      - fusion.md
      - papers.md
      - audit.md
      - templates.md
      - identification.md
      - training.md
      - methods.md
      - formats.md
      - glossary.md
  - Results:
      - accuracy.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md
  - Changelog: changelog.md

theme:
  name: readthedocs
  highlightjs: false  # it would come from a CDN; Pygments colours the code instead
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

hooks: [tools/manual.py]
watch: [README.md, CHANGELOG.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [engine]
          options:
            extensions: [tools/api_reference.py]
            heading_level: 3
            line_length: 90
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
