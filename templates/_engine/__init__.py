"""One call of a template: entering it, answering its requests, and creating variables."""
