"""The version of this Jobyard."""

VERSION = "0.2.0"
