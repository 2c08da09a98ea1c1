"""nybl inside other libraries. Each package imports its host only when it is used."""
