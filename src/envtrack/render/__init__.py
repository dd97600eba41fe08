"""Text, Markdown and HTML."""
