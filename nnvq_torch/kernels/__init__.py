"""Primitives: stateless functions of tensors, one file each, defined by their torch forms.

`numba/` and `triton/` hold faster forms under the same names, and `forms.py` chooses among them.
"""
