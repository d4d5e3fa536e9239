"""What happens inside one `Graph.execute`: binding arrays, and getting them through the device."""
