"""Models of other libraries as compositions. Each importer is built on the public API."""
