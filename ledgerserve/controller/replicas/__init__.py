"""What happens when a DP replica dies: its sequences go on elsewhere, and it is started again."""
