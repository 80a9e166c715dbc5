"""What the command line does on a cluster, from a kubeconfig alone."""
