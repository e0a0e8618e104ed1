"""Collections that are partitioned by entry id into several stores."""
