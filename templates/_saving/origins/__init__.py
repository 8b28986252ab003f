"""What each automatic name stands for, saved so that an edited model cannot swap values."""
