# mkdocs serve -f .mkdocs.yml
site_name: pyrojlcm
strict: true
use_directory_urls: false  # so that the built pages also open from disk
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # it comes from a CDN; Pygments colours the code instead

nav:
  - index.md
  - from-lcmm.md
  - Guide:
      - data.md
      - model.md
      - estimation.md
      - Choosing the classes: selection.md
      - prediction.md
      - reports.md
      - saved-models.md
      - extending.md
      - troubleshooting.md
  - Evidence:
      - validation.md
      - performance.md
  - Reference:
      - command-line.md
      - api.md
      - architecture.md
      - changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      toc_depth: 4

extra_css: [tables.css]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/griffe_facade.py]
            docstring_style: numpy
            docstring_options:
              warnings: false  # fit documents the names inside **options, which its signature lacks
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
