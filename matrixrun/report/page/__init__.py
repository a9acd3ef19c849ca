"""Builds report.html: one offline file. Failures are plain HTML, and scripts add the interactive views."""
