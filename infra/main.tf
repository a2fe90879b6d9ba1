terraform {
  required_version = ">= 1.5"
  required_providers {
    aws = { source = "registry.terraform.io/hashicorp/aws", version = ">= 5.0" }
  }
}

variable "bucket" {
  description = "The name of the bucket to create."
  type        = string
}

variable "vpc_id" {
  description = "The network that the cluster runs in."
  type        = string
}

variable "admin_cidr" {
  description = "The private range from which `ray up` connects over SSH."
  type        = string
  validation {
    condition     = can(regex("^(10\\.|192\\.168\\.|172\\.(1[6-9]|2[0-9]|3[01])\\.).*/(1[2-9]|2[0-9]|3[0-2])$", var.admin_cidr))
    error_message = "Give a private range, /12 or narrower."
  }
}

output "bucket_url" {
  value = "s3://${aws_s3_bucket.data.id}"
}

output "security_group_id" {
  value = aws_security_group.cluster.id
}
