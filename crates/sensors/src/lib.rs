//! Memory limits and readings: the machine, cgroups, processes and devices.
