"""What a job hands back: findings, measurements and their JSON form."""
