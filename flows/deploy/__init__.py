"""The deployments and the notifications with which flows run unattended."""
