"""Architecture search at every opt level: throw-away models, inner passes, DDP and synchronized batch norm."""
