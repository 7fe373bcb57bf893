"""The computation of each job: one public function per job class, which takes the job and writes its output."""
