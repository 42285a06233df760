"""`mindseq serve`: translation over HTTP."""
