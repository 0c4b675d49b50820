"""Guests: their images, and VMs that are booted once and restored afterwards."""
