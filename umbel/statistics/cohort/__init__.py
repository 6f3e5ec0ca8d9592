"""A study's cohort: its baseline table and its survival curves, computed from sums over the sites.

docs/cohort.md has the method. A site turns its `rows` into an `outline` and then into `sums`, within the least sizes of
`limits`. The server adds the sums up, and `summary` makes the result that `models` defines.
"""
