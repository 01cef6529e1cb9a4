"""The kernels: one interface (`codec`) over back ends that agree bit for bit."""
