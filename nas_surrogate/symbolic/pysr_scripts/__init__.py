"""Scripts for the interpreter that has PySR, which may be older and lack this package.

They have a folder of their own because Python searches a script's folder first: beside
``symbolic/pysr.py`` they would import that in place of PySR.
"""
