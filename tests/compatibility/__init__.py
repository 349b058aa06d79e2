"""The two promises to users of 0.1.0 (commits 41b5889, 5f57274), tested through public names.

Programs written against it keep working, and the files that it wrote still open whole.
released/ holds what it really wrote and answered, as record.py took it down.
"""
