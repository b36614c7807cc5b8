"""Results as terminal text, Markdown, JUnit and HTML."""
