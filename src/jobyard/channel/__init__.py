"""TLS between the controller and its pilots: a doorbell, and a mirror for those in a sandbox."""
