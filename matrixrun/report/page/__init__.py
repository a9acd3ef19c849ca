"""report.html: one file that works offline. The answer is plain HTML, and scripts add the rest."""
