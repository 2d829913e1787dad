"""Engines and kubelets give every failed pull the same status, so only their words tell an outage from a refusal."""

import re

OUTAGE = re.compile(
    r"dial tcp|timeout|deadline exceeded|toomanyrequests|qps exceeded|(status:?|code|:) (429|50\d)\b", re.IGNORECASE
)
"""Matches the message of a pull that failed because the registry was down or throttling.

Engines and kubelets give every failed pull the same status, so only the text tells an outage from a denial.
"""
