"""RMSNorm, alone and with its neighbours."""
