"""Presentation of search results: CSV and HTML reports, and contact sheets."""
