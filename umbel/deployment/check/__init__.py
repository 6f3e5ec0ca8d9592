"""`umbel site --check`, which tests the data, the policy and the connection before any run depends on them."""

from umbel.deployment.check.site import check_site

__all__ = ["check_site"]
