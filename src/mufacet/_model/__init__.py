"""What SCMCS and SCMNMF share."""
