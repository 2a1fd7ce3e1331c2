"""From global to shared memory."""
