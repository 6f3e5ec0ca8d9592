"""Writing HTML, Markdown, SVG and Matplotlib's figures, whatever they show."""
