"""Every private torch API and override, so that a new release breaks one place."""
