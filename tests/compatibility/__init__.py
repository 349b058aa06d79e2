"""The two promises to users of release 0.1.0 (commit 41b5889), tested through public names only.

Programs written against it keep working, and the files that it wrote still open whole.
released/ holds what it really wrote and answered, as record.py took it down.
"""
