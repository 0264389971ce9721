# The tools come from the project's own environment, so they agree with `make lint`, which builds it.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(nas_surrogate/|pyproject\.toml$)
        pass_filenames: false
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(nas_surrogate/|pyproject\.toml$)
        pass_filenames: false
