"""What has been decided: every decision, the blocks that still stand, the waivers and the promoted baseline."""
