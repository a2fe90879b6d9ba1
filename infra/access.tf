resource "aws_iam_role" "node" {
  for_each = toset(["head", "worker"])
  name     = "deo-ray-${each.key}"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_instance_profile" "node" {
  for_each = aws_iam_role.node
  name     = each.value.name
  role     = each.value.name
}

# Nodes read the whole bucket, and write only results: they cannot change the scenes or the weights.
resource "aws_iam_role_policy" "bucket" {
  for_each = aws_iam_role.node
  role     = each.value.id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = "s3:ListBucket", Resource = aws_s3_bucket.data.arn },
      { Effect = "Allow", Action = "s3:GetObject", Resource = "${aws_s3_bucket.data.arn}/*" },
      {
        Effect   = "Allow"
        Action   = ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
        Resource = [for prefix in ["shards", "runs", "maps", "jobs"] : "${aws_s3_bucket.data.arn}/${prefix}/*"]
      },
    ]
  })
}

# The head starts workers, and can end only the instances of its own cluster.
resource "aws_iam_role_policy" "autoscaler" {
  role = aws_iam_role.node["head"].id
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      { Effect = "Allow", Action = ["ec2:Describe*", "ec2:RunInstances"], Resource = "*" },
      {
        Effect    = "Allow"
        Action    = "ec2:CreateTags"
        Resource  = "*"
        Condition = { StringEquals = { "ec2:CreateAction" = "RunInstances" } }
      },
      {
        Effect    = "Allow"
        Action    = ["ec2:TerminateInstances", "ec2:CreateTags"]
        Resource  = "*"
        Condition = { StringEquals = { "aws:ResourceTag/ray-cluster-name" = "deo-ray" } }
      },
      { Effect = "Allow", Action = "iam:PassRole", Resource = aws_iam_role.node["worker"].arn },
    ]
  })
}

resource "aws_security_group" "cluster" {
  name   = "deo-ray"
  vpc_id = var.vpc_id
  ingress {
    description = "Nodes reach each other"
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    self        = true
  }
  ingress {
    description = "SSH, through which the dashboard is forwarded"
    protocol    = "tcp"
    from_port   = 22
    to_port     = 22
    cidr_blocks = [var.admin_cidr]
  }
  egress {
    protocol    = "-1"
    from_port   = 0
    to_port     = 0
    cidr_blocks = ["0.0.0.0/0"]
  }
}
