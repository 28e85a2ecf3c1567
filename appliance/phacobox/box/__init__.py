"""Host-level tools of a unit: provisioning, doctor, the console and updates."""
