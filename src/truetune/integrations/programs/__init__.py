"""Making an unedited program faster: `truetune capture`, `truetune run` and `tt.apply`."""
