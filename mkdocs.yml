site_name: tf-templates
site_description: TensorFlow functions that create their variables once and reuse them in every execution mode
site_dir: .tox/site
strict: true
exclude_docs: "*.py"
hooks: [docs/contributing/site_hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Rules: rules.md
  - Guides:
      - keras.md
      - rnns.md
      - stacking.md
      - values.md
      - inspecting.md
      - saving.md
      - loading.md
      - copies.md
      - distribution.md
      - performance.md
      - migrating.md
      - recipes.md
  - Reference:
      - api.md
      - errors.md
      - Examples: examples/index.md
      - changelog.md
  - For contributors:
      - contributing/internals.md
      - contributing/formats.md
      - contributing/benchmark.md
not_in_nav: examples/*

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/contributing/site_hooks.py]
            heading_level: 3
            members_order: source
            filters: ["!^_", "!_config$", "!_own_variables$"]
            merge_init_into_class: false
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
