"""`report.html`: one file that shows how runs went. No MindSpore."""
